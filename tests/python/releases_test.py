"""A sample of the cases of steps and blocks, which CI has time to run on other releases of PyTorch.

It has one of each part of the adapter, and each that has ever differed between releases.
"""

# ruff: noqa: F401
from argument_cases import test_two_classes_of_one_name_are_told_apart_by_what_is_read_of_them
from block_cases import (
    bench,
    test_a_function_that_is_given_zeros_anyway_may_have_an_unused_result,
    test_blocks_train_as_their_plain_twins_do,
)
from draw_cases import test_other_generators_give_the_plain_runs_numbers
from path_cases import (
    test_a_draw_on_the_host_is_uploaded_at_each_call,
    test_a_read_selects_among_recordings,
)
from step_cases import (
    test_a_baked_value_that_changes_selects_another_key,
    test_replaced_tensors_are_taken_back,
)
from update_cases import test_an_error_of_the_optimizers_own_is_raised_and_training_goes_on
