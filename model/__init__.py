"""The network and how it is trained. Knows neither storage nor Prefect."""
