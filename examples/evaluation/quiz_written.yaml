# The same questions, but the model writes its answer.
include: quiz.yaml
task: quiz_written
output_type: generate_until
description: "Question: What colour is grass?\nAnswer: Green.\n\n"
doc_to_choice: null
doc_to_target: "{{choices[answer]}}"
generation_kwargs: {until: ["\n", "."], max_gen_toks: 8, do_sample: false}
filter_list: [{name: stripped, filter: [{function: remove_whitespace}, {function: take_first}]}]
metric_list: [{metric: exact_match, aggregation: mean, higher_is_better: true, ignore_case: true}]
