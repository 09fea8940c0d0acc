"""Where flows run: Prefect servers, deployments and schedules."""
