"""Figures that follow from a study's grid. catalogue.py lists them."""
