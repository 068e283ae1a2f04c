# Any of torch's schedulers. It is stepped after every optimizer step, not once an epoch.
# schedule=torch schedule._target_=torch.optim.lr_scheduler.StepLR +schedule.step_size=1000
_target_: ???
warmup_steps: 0  # the scheduler's rate is scaled up from zero over these
