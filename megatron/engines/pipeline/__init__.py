"""Pipeline parallelism: schedules, passes and point-to-point messages."""
