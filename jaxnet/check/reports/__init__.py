"""Rows, tables and hints."""
