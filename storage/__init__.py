"""Everything kept in a folder or a bucket. Knows neither torch nor Prefect."""
