"""Chat templates that behave as those of well-known families do, each with the trait that makes labelling hard."""

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from workloads.data.tokenizer import Vocabulary

TEMPLATES = {
    # Native tools, and a line feed after the end token.
    "qwen2.5": """
        {%- if tools %}<|open|>system{{ '\\n' }}{{ tools | tojson }}<|end|>{{ '\\n' }}{% endif %}
        {%- for m in messages %}<|open|>{{ m.role + '\\n' + m.content }}
            {%- for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}</call>{% endfor %}<|end|>{{ '\\n' }}
        {%- endfor %}{{ '<|open|>assistant\\n' if add_generation_prompt }}""",
    # Reasoning is written in the last turn only.
    "qwen3": """
        {%- for m in messages %}<|open|>{{ m.role + '\\n' }}
            {%- if m.role == 'assistant' and loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}
            {{- m.content }}<|end|>{{ '\\n' }}
        {%- endfor %}{{ '<|open|>assistant\\n' if add_generation_prompt }}""",
    # A start token, today's date, and trimmed content.
    "llama3.2": """
        {{- bos_token }}Today: {{ strftime_now("%d %b %Y") }}<|end|>
        {%- for m in messages %}<|open|>{{ m.role + '\\n\\n' + m.content | trim }}<|end|>{% endfor %}
        {{- '<|open|>assistant\\n\\n' if add_generation_prompt }}""",
    # No system turn, strict alternation, and an end of turn that is not the end token.
    "gemma2": """
        {{- bos_token }}{% for m in messages %}
            {%- if m.role != ['user', 'assistant'][loop.index0 % 2] %}
                {{- raise_exception('roles alternate') }}{% endif %}
            {{- '<|open|>' + m.role + '\\n' + m.content }}<|turn|>{{ '\\n' }}
        {%- endfor %}{{ '<|open|>assistant\\n' if add_generation_prompt }}""",
    # The end token closes the whole text.
    "phi3": """
        {%- for m in messages %}<|open|>{{ m.role + '\\n' + m.content }}<|turn|>{{ '\\n' }}{% endfor %}
        {{- '<|open|>assistant\\n' if add_generation_prompt else eos_token }}""",
    # The system turn is shown only in a user's turn that comes last.
    "mistral-nemo": """
        {{- bos_token }}{% for m in messages if m.role != 'system' %}
            {%- if m.role == 'user' %}[INST]
                {{- messages[0].content + ' ' if loop.last and messages[0].role == 'system' }}
                {{- m.content }}[/INST]
            {%- else %}{{ m.content + eos_token }}{% endif %}
        {%- endfor %}""",
    # The prompt opens the reasoning, which is stripped from every finished turn.
    "deepseek-r1": """
        {%- for m in messages %}<|open|>{{ m.role }}:{{ m.content.split('</think>')[-1] }}
            {{- eos_token if m.role == 'assistant' }}
        {%- endfor %}{{ '<|open|>assistant:<think>\\n' if add_generation_prompt }}""",
    # Nothing ends a turn.
    "glm": """
        {%- for m in messages %}<|open|>{{ m.role + '\\n' + m.content }}{% endfor %}
        {{- '<|open|>assistant\\n' if add_generation_prompt }}""",
    "base": None,
}


def vocabulary(template):
    """One token a byte, and the added tokens of the templates above."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|start|>", "<|open|>", "<|end|>", "<|turn|>"])
    tokenizer.add_tokens([AddedToken(text, special=False) for text in ("<think>", "</think>", "</call>")])
    return Vocabulary(
        tokenizer, {"default": template} if template else {}, {"bos_token": "<|start|>", "eos_token": "<|end|>"}
    )
