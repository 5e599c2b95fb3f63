"""The part of the conformance suite that depends most on a dialect's spelling. `hosted` says how to run it all."""

import pytest
from conformance import test_arithmetic, test_control_flow, test_fast_math, test_math, test_views, test_workgroups
from conformance import test_atomics as atomics
from export import hosted


@pytest.fixture(params=["apple7", "gfx942"])
def device(request):
    return hosted.device(request.param)


test_bit_casts = test_arithmetic.test_bit_casts_regroup_lowest_bits_first
test_bit_counts = test_arithmetic.test_bit_counts
test_packed_dots = test_arithmetic.test_packed_dots_take_each_pair_of_signs
test_wide_numbers = test_arithmetic.test_wide_numbers_arrive_whole
test_variables = test_control_flow.test_variables_hold_vectors_bools_and_narrow_floats
test_rounding = test_math.test_rounding_to_whole_numbers_is_exact
test_functions = test_math.test_functions_are_within_their_bounds
test_estimates = test_fast_math.test_estimates_are_within_their_bounds_and_take_infinities
test_private_arrays = test_views.test_private_arrays_start_as_zeros_each_time_and_take_run_time_indices
test_places = test_workgroups.test_every_thread_knows_its_place
test_barriers = test_workgroups.test_barriers_order_shared_and_global_memory
test_atomics = test_workgroups.test_atomics_lose_no_update_and_return_the_old_value
test_16_bit_atomics = atomics.test_16_bit_adds_lose_no_update_and_leave_their_neighbours
test_ordered_atomics = atomics.test_the_last_workgroup_sees_what_the_others_released
test_shuffles = test_workgroups.test_subgroups_shuffle_and_reduce
test_votes = test_workgroups.test_subgroups_vote_and_run_independently
