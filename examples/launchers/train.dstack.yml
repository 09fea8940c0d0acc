# A task that dstack starts on a new machine whenever one is lost. From a clone of Milepost:
#   pip wheel --no-deps --wheel-dir ~/milepost-wheel .
#   dstack apply -f examples/launchers/fleet.dstack.yml
#   dstack apply -f examples/launchers/train.dstack.yml
# It has been checked against dstack's schema, and has not run on a cloud.
type: task
name: milepost
python: "3.12"
# Only the wheel goes up. `repos` would also send the clone's untracked files, such as one of credentials.
files:
  - ~/milepost-wheel:/milepost-wheel

fleets: [milepost]
backends: [aws]  # For gcp or azure, change the fleet and MILEPOST_CLOUD too, and install that store's extra below.
spot_policy: spot
resources:
  gpu: H100:1
  shm_size: 1GB

env:
  - MILEPOST_RUN=s3://my-bucket/runs/first
  - MILEPOST_CLOUD=aws
  - AWS_ACCESS_KEY_ID
  - AWS_SECRET_ACCESS_KEY
  # - MILEPOST_NOTIFY  # for alerts

# dstack repeats every exit code but 0, and counts `duration` from the latest failure, so it would never give up.
# So codes 2 and 3, which another try will not cure, become 0. `milepost status` says how the run has ended.
commands:
  - uv pip install /milepost-wheel/milepost-*.whl
  - |
    {
      trap 'kill -TERM $!; wait $!; exit $?' INT TERM
      milepost train "$MILEPOST_RUN" --set hardware.preemption_notice="$MILEPOST_CLOUD" &
      wait $!
      code=$?
      if [ $code = 2 ] || [ $code = 3 ]; then
        echo "THE RUN HAS FAILED with exit code $code, and is not started again."
        exit 0
      fi
      exit $code
    }

retry:
  on_events: [no-capacity, interruption, error]
  duration: 6h
stop_duration: 5m  # `dstack stop` leaves this long for the last upload.
