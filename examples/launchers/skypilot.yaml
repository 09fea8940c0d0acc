# A managed spot job, which SkyPilot starts on a new machine whenever one is lost. From a clone of Milepost:
#   pip wheel --no-deps --wheel-dir ~/milepost-wheel .
#   sky jobs launch examples/launchers/skypilot.yaml --env MILEPOST_RUN=s3://my-bucket/runs/first
# For alerts, export MILEPOST_NOTIFY and add: --secret MILEPOST_NOTIFY
# It has been checked against SkyPilot's schema, and has not run on a cloud.
name: milepost
# SkyPilot uploads all of this folder. The clone itself might hold a file of credentials.
workdir: ~/milepost-wheel

resources:
  infra: aws  # For gcp or azure, change MILEPOST_CLOUD too, and install that store's extra below.
  accelerators: H100:1
  use_spot: true
  job_recovery:
    # After 75 the run has committed, or this machine is broken. 1 is a failure that may pass, such as an outage.
    # max_restarts_on_errors would also repeat 2 and 3, which another try will not cure.
    recover_on_exit_codes: [1, 75]

envs:
  MILEPOST_RUN: s3://my-bucket/runs/first
  MILEPOST_CLOUD: aws

setup: |
  uv venv --python 3.12 --allow-existing ~/milepost-venv
  uv pip install --python ~/milepost-venv milepost-*.whl  # With an extra: "$(echo milepost-*.whl)[gcs]"

run: |
  exec ~/milepost-venv/bin/milepost train "$MILEPOST_RUN" --set hardware.preemption_notice="$MILEPOST_CLOUD"
