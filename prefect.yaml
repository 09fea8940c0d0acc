# There is no `schedules` key on purpose: with one, deploying again would delete the schedules that users added.
name: milepost

# Workers run the Milepost that is installed beside them.
pull: []

deployments:
  - name: run
    entrypoint: milepost.flows.pipeline.pretrain
    work_pool: {name: milepost}
