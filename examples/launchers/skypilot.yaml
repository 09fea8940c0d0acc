# A managed spot job, which SkyPilot starts on a new machine whenever one is lost. From a clone of Milepost:
#   sky jobs launch examples/launchers/skypilot.yaml --env MILEPOST_RUN=s3://my-bucket/runs/first
# It has been checked against SkyPilot's schema, and has not run on a cloud.
name: milepost
workdir: .

resources:
  infra: aws  # For gcp or azure, change MILEPOST_CLOUD too, and install that store's extra below.
  accelerators: H100:1
  use_spot: true
  job_recovery:
    recover_on_exit_codes: [75]  # The run has committed, or this machine is broken.

envs:
  MILEPOST_RUN: s3://my-bucket/runs/first
  MILEPOST_CLOUD: aws

setup: |
  uv venv --python 3.12 --allow-existing ~/milepost-venv
  uv pip install --python ~/milepost-venv .

run: |
  exec ~/milepost-venv/bin/milepost train "$MILEPOST_RUN" --set hardware.preemption_notice="$MILEPOST_CLOUD"
