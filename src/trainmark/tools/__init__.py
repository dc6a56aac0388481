"""A folder for each question. Each builds on the core, and the core imports none of them."""
