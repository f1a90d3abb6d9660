"""Whether an answer has the same value as its reference.

1. `notation` writes both in one spelling, and `units` takes a unit off a quantity.
2. `shapes` splits a list, tuple, equation or the like into its members, and `compare` matches those one by one.
3. `plain` settles numbers, words and times of day. Only what is left needs SymPy: `formulas` reads it and `symbolic`
   compares it.

What cannot be read is equal only to its own spelling, because rewarding a wrong answer is the worse mistake.
"""
