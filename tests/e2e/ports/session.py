"""A convolutional network in PyTorch (`torch`, which also exports it) or in ONNX Runtime, with no PyTorch."""

import sys

import numpy as np

how, *flags = sys.argv[1:]
images = np.random.default_rng("other" in flags).standard_normal((4, 3, 6, 6), np.float32)

if how == "torch":
    import torch
    from torch import nn

    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.Flatten(), nn.Linear(32, 10)).eval()
    if "export" in flags:
        for name in ("right", "stale"):
            options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}, "dynamo": False}
            torch.onnx.export(model, torch.from_numpy(images), f"{name}.onnx", **options)
            model[2].weight.data += 0.003 * torch.randn(8, 8, 3, 3)
    if "prepared" in flags:
        import onnxruntime

        onnxruntime.InferenceSession("right.onnx").run(None, {"x": images})
    with torch.set_grad_enabled("train" in flags):
        for _ in range(4 if "train" in flags else 1):
            scores = model(torch.from_numpy(images))
            if "train" in flags:
                scores.square().mean().backward()
                torch.optim.SGD(model.parameters(), 0.1).step()
                model.zero_grad()
else:
    import onnxruntime

    session = onnxruntime.InferenceSession(f"{how}.onnx")
    for part in (images[2:], images[:2]):
        if "bound" in flags:
            binding = session.io_binding()
            binding.bind_cpu_input("x", part)
            binding.bind_output(session.get_outputs()[0].name)
            session.run_with_iobinding(binding)
        else:
            print(session.run(output_names=None, input_feed={"x": part})[0].tobytes().hex())
    assert "alone" not in flags or "torch" not in sys.modules
