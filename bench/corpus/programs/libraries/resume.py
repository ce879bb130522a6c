"""Six steps straight, or with --resume a save and a restart after step 2. --resume weights loses Adam's moments."""

import torch
from common import BATCH, DECODER, causal_batch, flags, sentences
from transformers import LlamaConfig, LlamaForCausalLM, get_cosine_schedule_with_warmup

args = flags(resume="")


def build():
    model = LlamaForCausalLM(LlamaConfig(**DECODER))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    return model, optimizer, get_cosine_schedule_with_warmup(optimizer, 0, 6)


model, optimizer, schedule = build()
rows = sentences()
for step in range(6):
    if args.resume and step == 2:
        torch.save([x.state_dict() for x in (model, optimizer, schedule)], "resume.pt")
        saved = torch.load("resume.pt")
        model, optimizer, schedule = build()
        if args.resume == "weights":
            saved[1]["state"] = {}
        for part, state in zip((model, optimizer, schedule), saved, strict=False):
            part.load_state_dict(state)
    loss = model(**causal_batch(rows[step * BATCH : (step + 1) * BATCH])).loss
    loss.backward()
    optimizer.step()
    schedule.step()
    optimizer.zero_grad()
    print(step, loss.item())
