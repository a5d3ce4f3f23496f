"""The simulator reads sizes from the arguments of PyTorch's kernels, whose layout a new release may change."""

import pytest
import torch
import torch.nn.functional as F

CARD = "RTX 3090"
GB_PER_S, FP32, TF32, FP16 = 820, 21, 30, 61  # what the simulator's RTX 3090 reaches


def busy_s(work):
    import gpusim

    work()
    before = gpusim.counters()["busy_ns"]
    work()
    return (gpusim.counters()["busy_ns"] - before) / 1e9


def test_a_card_has_its_name_memory_and_speeds(gpu):
    def job():
        a = torch.empty(2048, 2048, device="cuda")
        half = a.half()
        times = [busy_s(lambda: a @ a), busy_s(lambda: half @ half)]
        torch.set_float32_matmul_precision("high")
        card = torch.cuda.get_device_properties(0)
        return card.name, card.total_memory >> 30, (card.major, card.minor), [*times, busy_s(lambda: a @ a)]

    *card, times = gpu(job, card=CARD)
    assert card == ["NVIDIA GeForce RTX 3090", 24, (8, 6)]
    assert [2 * 2048**3 / seconds / 1e12 for seconds in times] == pytest.approx([FP32, FP16, TF32], rel=0.05)


def test_sorting_runs(gpu):
    def job():
        rows = torch.rand(16, 1000, device="cuda")
        return rows[:, :2].argsort().shape, rows.topk(5).indices.shape

    assert gpu(job) == ((16, 2), (16, 5))


def test_an_optimiser_costs_the_memory_that_it_moves(gpu):
    def job():
        weights = [torch.nn.Parameter(torch.empty(size, device="cuda")) for size in [10_000_000] * 2 + [100] * 200]
        for weight in weights:
            weight.grad = torch.empty_like(weight)
        return [busy_s(torch.optim.AdamW(weights, **{kind: True}).step) for kind in ("foreach", "fused")]

    passes = [seconds * GB_PER_S * 1e9 / 80e6 for seconds in gpu(job, card=CARD)]
    assert passes == pytest.approx([21, 7], rel=0.05)


def test_fused_attention_and_bf16_convolutions_cost_their_arithmetic(gpu):
    def job():
        q = torch.empty(2, 8, 4096, 64, device="cuda", dtype=torch.half, requires_grad=True)
        mask = torch.empty(4096, 4096, device="cuda", dtype=torch.half)
        ways = ({}, {"attn_mask": mask}, {"is_causal": True})
        x, w = torch.empty(8, 64, 56, 56, device="cuda"), torch.empty(64, 64, 3, 3, device="cuda")
        return (
            [busy_s(lambda way=way: F.scaled_dot_product_attention(q, q, q, **way).backward(q)) for way in ways],
            [busy_s(lambda t=t: F.conv2d(x.to(t), w.to(t))) for t in (torch.half, torch.bfloat16)],
        )

    attention, (fp16, bf16) = gpu(job, card=CARD)
    whole = 14 * 16 * 4096**2 * 64 / (0.7 * FP16 * 1e12)
    assert attention == pytest.approx([whole, whole, whole / 2], rel=0.1)
    assert bf16 == pytest.approx(fp16)
