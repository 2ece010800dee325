base_model: org/model
rl: dpo
rl_beta: 0.1
learning_rate: 5.0e-7
datasets: [{path: json, data_files: [a.json, b.json], type: chat_template.default}]
test_datasets: [{path: org/data, split: test}]
deepspeed: deepspeed.json
save_steps: 0.25
