"""The tables: CSV for programs, and Markdown, LaTeX and the terminal for people."""
