"""Turns run folders into the tables that `paper_tables` judges, and writes the report."""
