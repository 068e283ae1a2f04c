launcher:
  parallel: 1  # trials of a sweep that run at once; auto: as many as fit

halving:
  first_step: null  # the step at which a sweep first stops its worst settings; null: never
  factor: 3         # one in so many goes on, for so many times as long
