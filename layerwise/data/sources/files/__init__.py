"""Reads a table from a file: text in any usual dialect, a workbook or Parquet."""
