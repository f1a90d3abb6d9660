"""One published loss or advantage a file, each written as a user would write their own.

In the losses a token has three log-probs: `logprobs` now, `inputs["old"]` before the step's first update, and
`inputs["logprobs"]` from the sampler. `inputs["rho"]` corrects for the gap between the last two.
"""
