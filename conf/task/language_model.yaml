_target_: ${pkg:tasks.language_model.LanguageModel}
sample_length: 200  # characters to write at each validation
