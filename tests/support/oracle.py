"""What "the same text" means: fed through `transformers` in float32, each token is within a margin of the top logit."""

import functools

import torch
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

LOGIT_MARGIN = 1e-3

torch.set_num_threads(1)  # beside a live fleet, torch's threads spend their time waiting for each other


class Oracle:
    def __init__(self, source):
        self.model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).eval()
        # Not AutoTokenizer, which rebuilds SmolLM2's tokenizer without the digit splitting of its tokenizer.json.
        self.tokenizer = PreTrainedTokenizerFast.from_pretrained(source)

    @torch.no_grad()
    def logits(self, prompt, output):
        """Row i is what the reference thinks of the position of `output[i]`."""
        return self.model(torch.tensor([prompt + output[:-1]]), logits_to_keep=len(output)).logits[0]

    def assert_greedy(self, prompt, output, margin=LOGIT_MARGIN):
        logits = self.logits(prompt, output)
        shortfalls = logits.max(dim=1).values - logits[range(len(output)), output]
        assert shortfalls.max() <= margin, f"token {shortfalls.argmax()} is {shortfalls.max():.4f} below the top"

    @functools.cache  # noqa: B019 - oracles live as long as the test run
    def greedy(self, prompt, max_tokens, stop_at_end=True):
        inputs = torch.tensor([prompt])
        options = {} if stop_at_end else {"eos_token_id": None}
        output = self.model.generate(
            inputs, attention_mask=torch.ones_like(inputs), max_new_tokens=max_tokens, do_sample=False, **options
        )
        return output[0, len(prompt) :].tolist()

    def chat_ids(self, messages):
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)

    def text(self, token_ids):
        return self.tokenizer.decode(token_ids, skip_special_tokens=True)


@functools.cache
def oracle_for(source):
    return Oracle(str(source))
