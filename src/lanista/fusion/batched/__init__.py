"""The batched back end: the recorded steps of a cohort, merged into few torch calls and replayed on a GPU.

A candidate's step is recorded on a `tape`. The `troupe` gathers the tapes that wait on one chunk of batches
into packs. A `pack` has one `program`, whose calls are ordered by `schedule` and merged by `rules`, and one
`update` of the weights on its `shelf`. On CUDA its whole step is captured once, for `replay` on a stream.
"""
