"""CSV files, Parquet files and data frames, read through DuckDB."""
