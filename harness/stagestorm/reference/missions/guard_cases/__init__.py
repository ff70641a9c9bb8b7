"""Generated cases for the guard missions. All are synthetic and harmless.

Each guard has two sets of templates with separate seeds: `tuning`, which was looked at while the
guard was written, and `held-out`, which was not looked at until it was frozen. Whoever changes a
guard after seeing its held-out misses must move those templates to `tuning`, and write new ones.
"""
