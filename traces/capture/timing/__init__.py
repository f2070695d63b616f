"""The second stage: how long compute takes, by a clock as the job runs or by a profile later."""
