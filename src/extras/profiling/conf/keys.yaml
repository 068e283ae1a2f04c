trainer:
  profile: false  # write a profiler trace and time the wait for data, as debug=profile does
