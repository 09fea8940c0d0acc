# dstack starts a task only in a fleet. This one has no machine until train.dstack.yml asks for one.
type: fleet
name: milepost
nodes: 0..1
backends: [aws]
spot_policy: spot
resources:
  gpu: H100:1
idle_duration: 5m  # By default, a fleet keeps an idle machine for three days.
