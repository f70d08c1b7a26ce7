import pytest

from kernels.profiling import Span, summarise


def test_a_profile_sorts_kernels_and_finds_the_gaps():
    spans = [
        Span(0, 1000, "_matmul"),
        Span(500, 800, "Memcpy DtoD"),
        Span(3000, 5000, "sm90_xmma_wgrad_indexed_implicit_gemm_bf16"),
        Span(5000, 6000, "multi_tensor_apply_kernel<FusedAdamMathFunctor>"),
    ]
    report = summarise(spans, 1)
    assert {kind: row["ms"] for kind, row in report["kinds"].items()} == pytest.approx(
        {"fused 1x1 convolution": 1, "copy, cast or fill": 0.3, "convolution, weight gradient": 2, "optimizer": 1}
    )
    assert (report["step_ms"], report["idle_ms"]) == (6, 2)
    assert report["idle_before_ms"] == {spans[2].name: 2}
