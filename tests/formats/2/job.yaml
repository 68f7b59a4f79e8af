# Each job key that release 0.2 added.
model: Qwen/Qwen3-8B
max_steps: 200
weight_decay: 0.01
keep: last
target_modules: [q_proj, "layers.0.*"]
special_tokens: ["<ticket>", "</ticket>"]
chat_template_kwargs: {enable_thinking: false}
group_by: customer_id
alias: support-bot
