# There is no `schedules` key on purpose: with one, deploying again would delete the schedules that users added.
name: milepost

# Workers run the Milepost that is installed beside them.
pull: []

definitions:
  shared: &shared
    name: run
    tags: [milepost]
    work_pool:
      name: milepost
      job_variables:
        # The automation that `milepost serve` adds takes 90 s without a heartbeat for a dead machine.
        env: {PREFECT_FLOWS_HEARTBEAT_FREQUENCY: "30"}

deployments:
  - {<<: *shared, entrypoint: milepost.flows.pipeline.pretrain}
  - {<<: *shared, entrypoint: milepost.flows.pipeline.continue_run}
  - {<<: *shared, entrypoint: milepost.flows.pipeline.prepare}
  - {<<: *shared, entrypoint: milepost.flows.scoring.evaluate}
  - {<<: *shared, entrypoint: milepost.flows.sweeping.sweep}
