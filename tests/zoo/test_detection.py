"""`check_op` finds each fault with the check that is meant for it, and accuses no healthy op."""

import functools
import runpy

import pytest

from fixtures.zoo import AWKWARD, FAULTS, assert_reproduces, isolated
from fixtures.zoo.aten import TORCH_OPS
from fixtures.zoo.judges import check_op_alarms, is_op, warm_up
from pytest_natten import check_op

PUBLISHED_MISSES = ("half_only_gradient_is_summed_in_half",)  # see docs/detection.md
FAULTS_OF_TORCH = (
    *("argmax", "grid_sampler_2d", "_adaptive_avg_pool2d", "pixel_shuffle", "group_norm", "view_as_real"),
    *("upsample_nearest2d", "native_layer_norm", "_native_batch_norm_legit", "native_dropout", "randperm"),
    *("masked_select", "mse_loss", "smooth_l1_loss", "binary_cross_entropy", "gather", "expand"),
)

# One fault of each kind, and the check that must name it.
SENTINELS = {
    "overload_without_fake": "fake.runs",
    "fake_ignores_keepdim": "fake.shape",
    "fake_extra_block": "fake.shape",
    "fake_skips_promotion": "fake.dtype",
    "fake_forgets_channels_last": "fake.strides",
    "fake_always_on_cpu": "fake.device",
    "fake_needs_both_optionals": "fake.runs",
    "fake_stale_default": "fake.shape",
    "fake_divmod_of_size": "fake.dynamic",
    "fake_negative_length": "fake.runs",
    "fake_takes_len": "fake.dynamic",
    "fake_assumes_distinct": "fake.shape",
    "cast_is_no_copy": "schema.mutation",
    "disabled_blend_returns_view": "schema.aliasing",
    "one_tensor_returned_twice": "schema.aliasing",
    "backward_op_returns_one_buffer": "grad.aliasing",
    "weight_read_as_contiguous": "kernel.layout",
    "out_rows_assumed_adjacent": "kernel.layout",
    "zero_stride_means_default": "kernel.layout",
    "pointer_rounded_to_alignment": "kernel.layout",
    "same_storage_taken_for_same_tensor": "kernel.layout",
    "integer_output_skipped": "kernel.uninitialised",
    "maximum_over_whole_vectors": "kernel.bounds",
    "half_precision_stored_in_pairs": "kernel.bounds",
    "null_bias_dereferenced": "eager.runs",
    "waits_for_a_tile_that_never_starts": "eager.runs",
    "tail_lost_after_first_tile": "reference.values",
    "argmax_of_nan_is_not_found": "kernel.non_finite",
    "grid_is_cut_off": "kernel.rows",
    "slot_offset_in_int32": "kernel.offsets",
    "shared_bias_reaches_one_row": "reference.values",
    "large_blocks_are_half_read": "reference.values",
    "zero_row_has_no_direction": "kernel.nan",
    "scan_carries_in_half": "kernel.precision",
    "output_buffer_reused": "state.calls",
    "default_dtype_left_changed": "state.global",
    "gradient_forgets_alpha": "grad.values",
    "gradient_read_by_pointer": "grad.layout",
    "shift_gradient_tied_to_gain": "grad.partial",
    "backward_branches_on_values": "grad.traceable",
    "wrapper_calls_item": "compile.graph_breaks",
    "serving_path_drops_argument": "mode.no_grad",
    "kernel_only_on_autograd_key": "mode.inference",
    "wrapper_casts_one_operand": "mode.autocast",
    "export_decomposition_is_stale": "compile.export",
    "flexible_layout_is_a_lie": "compile.inductor",
    "vmap_needs_both_batched": "mode.vmap",
    "tangent_has_wrong_sign": "grad.forward_mode",
    "func_grad_raises": "grad.func",
    "flops_forget_batch": "flops.count",
    "convolution_counts_macs": "flops.count",
    "saved_tensors_unpacked_twice": "train.checkpoint",
    "saved_on_the_class": "train.accumulate",
    "frozen_partner_not_saved": "train.second_order",
    "second_output_keeps_version": "train.version",
    "flexible_tag_on_a_picky_op": "compile.layouts",
    "batch_typed_int": "compile.sizes",
    "statistic_is_dead_code": "compile.effects",
    "fake_kernel_fills_the_cache": "compile.residue",
    "output_is_an_attribute_of_ctx": "process.leaks",
    "arguments_passed_in_a_global": "process.threads",
    "handle_belongs_to_the_parent": "process.fork",
}
# One hangs; the other is a class defined in a function, which a script cannot import.
NO_REPLAY = {"waits_for_a_tile_that_never_starts", "tangent_has_wrong_sign"}
warm = functools.cache(warm_up)


@pytest.fixture(autouse=True)
def _repro_scripts_stay_out_of_the_checkout(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def alarms(entry, faulty=False, **options):
    """A faulty op runs only in the engine's forks, so building it here is safe."""
    return check_op_alarms(
        entry, faulty, **options, **({"timeout": 5} if faulty and entry.kind == "hang" else {})
    )


def test_every_kind_has_one_sentinel_and_more_cases():
    kinds = [entry.kind for entry in FAULTS.values()]
    assert sorted(FAULTS[name].kind for name in SENTINELS) == sorted(set(kinds))
    assert min(map(kinds.count, kinds)) >= 2


@pytest.mark.parametrize(("name", "check"), SENTINELS.items())
def test_sentinel(name, check):
    assert list(alarms(FAULTS[name], faulty=True, checks=[check])) == [check]
    assert alarms(FAULTS[name], checks=[check]) == {}


@pytest.mark.parametrize("name", [*list(AWKWARD)[::2], *list(FAULTS)[::8]])
def test_healthy_op_passes_the_checks_that_do_not_compile(name):
    assert alarms((FAULTS | AWKWARD)[name], skip=["compile", "grad.traceable"], examples=4) == {}


@pytest.mark.slow
@pytest.mark.parametrize("name", FAULTS)
def test_fault_is_caught_or_a_published_miss(name):
    assert bool(alarms(FAULTS[name], faulty=True)) == (name not in PUBLISHED_MISSES)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*FAULTS, *AWKWARD])
def test_healthy_op_is_cleared(name):
    assert alarms((FAULTS | AWKWARD)[name]) == {}


@pytest.mark.slow
@pytest.mark.parametrize("name", TORCH_OPS)
def test_torch_op_is_cleared_or_shown_to_be_faulty(name):
    case = TORCH_OPS[name].build()
    report = check_op(case.fn, case.args, case.kwargs, case.reference)
    failures = report.failures
    assert not report.errors, report
    assert bool(failures) == (name in FAULTS_OF_TORCH), failures
    for failure in failures:
        assert_reproduces(failure.repro, failure.message)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "check"), [item for item in SENTINELS.items() if item[0] not in NO_REPLAY])
def test_repro_script_fails_until_the_op_is_fixed(name, check):
    # Each child builds the op under the same name, as if its author had edited it between runs.
    def find():
        case = FAULTS[name].build(faulty=True)
        (failure,) = check_op(case.fn, case.args, case.kwargs, case.reference, checks=[check]).failures
        return failure, is_op(case.fn) and is_op(FAULTS[name].build().fn)

    def replay_when_fixed():
        FAULTS[name].build()
        runpy.run_path(failure.repro, run_name="__main__")

    warm(skip=("compile.inductor",))
    failure, names_the_op = isolated(find)
    assert_reproduces(failure.repro, failure.message, lambda: FAULTS[name].build(faulty=True))
    if names_the_op:  # a nested wrapper is copied into the script, fault and all
        isolated(replay_when_fixed)
