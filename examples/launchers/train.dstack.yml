# A task that dstack starts on a new machine whenever one is lost. From a clone of Milepost:
#   dstack apply -f examples/launchers/train.dstack.yml
# It has been checked against dstack's schema, and has not run on a cloud.
type: task
name: milepost
python: "3.12"
repos:
  - ../..

backends: [aws]  # For gcp or azure, change MILEPOST_CLOUD too, and install that store's extra below.
spot_policy: spot
resources:
  gpu: H100:1
  shm_size: 1GB

env:
  - MILEPOST_RUN=s3://my-bucket/runs/first
  - MILEPOST_CLOUD=aws
  - AWS_ACCESS_KEY_ID
  - AWS_SECRET_ACCESS_KEY

commands:
  - uv pip install .
  - exec milepost train "$MILEPOST_RUN" --set hardware.preemption_notice="$MILEPOST_CLOUD"

# dstack cannot tell exit code 75 from others, so bad input is retried too. Run `milepost plan` first.
retry:
  on_events: [no-capacity, interruption, error]
  duration: 6h
stop_duration: 5m  # `dstack stop` leaves this long for the last upload.
