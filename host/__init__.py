"""What a person drives: data sets, training, evolution, reports and the command line."""
