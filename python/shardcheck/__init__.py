"""Is a parallel training run the same job as its reference run?"""
