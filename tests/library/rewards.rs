//! GRPO with a program's own reward.

use ftc::{CompileOptions, Prompt, RewardFunction, RunOptions, Spec};
use serde_json::{Value, json};

use crate::support::{Folder, Run, model};

#[test]
fn a_function_rewards_as_the_rule_that_it_spells_and_its_failure_is_an_error() {
    let folder = Folder::with_job(0);
    model::write_numbered_words(&folder);
    folder.write_records(&[1, 2].map(|len| json!({"prompt": "w5 ".repeat(len), "Word": "w1"})));
    let plan = |name, rewards| {
        let objective = format!("objective: Grpo(group: 6, max_tokens: 4, rewards: [{rewards}])");
        let spec = folder.write_spec(name, &[&objective, "target.ranks: 2", "train.steps: 2"]);
        Spec::load(folder.path(&spec)).unwrap().compile(&CompileOptions::default(), |_| ()).unwrap()
    };
    let train = |name, rewards, reward| {
        let mut options = RunOptions::default();
        options.reward = reward;
        plan(name, rewards).train(&options, |_| ()).map(|_| Run::read(&folder.path(name)))
    };
    let holds_word = RewardFunction::new(|reply| {
        let record: Value = reply.record.parse()?;
        Ok(reply.text.contains(record["word"].as_str().ok_or("no word")?).into())
    });
    let by_rule = train("rule", r#"Matches("w1")"#, None).unwrap();
    assert!(by_rule.column("grad_norm")[0] > 0.0);
    by_rule.assert_identical(&train("function", "", Some(holds_word)).unwrap(), "a function");

    let cause = |function| train("failed", "", Some(function)).err().unwrap().cause;
    assert!(cause(RewardFunction::new(|_| Err("the judge is away".into()))).contains("the judge is away"));
    assert!(cause(RewardFunction::new(|_| Ok(f64::NAN))).contains("gave NaN"));

    let (trained, options, prompts) = (plan("function", ""), RunOptions::default(), ["w5", "w6 w7"].map(Prompt::new));
    let alone = prompts.each_ref().map(|prompt| trained.generate(prompt, &options, |_| ()).unwrap());
    assert_eq!(trained.generate_all(&prompts, &options, |_| ()).unwrap(), alone);
}
