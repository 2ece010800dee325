//! A run checks its kernels first, and uses a fast variant only where that is right and faster.

use std::fs;

use crate::machine::{Machine, wide_job};
use crate::support::{Folder, Output, Run};

const QLORA: [&str; 3] = ["precision: Bf16", "quantize: Nf4()", "adapter: Lora(rank: 16)"];

/// A card with a cache of its own, since verdicts on planted defects must reach no other test.
struct Card {
    folder: Folder,
    capability: &'static str,
}

impl Card {
    fn new(capability: &'static str) -> Self {
        Self { folder: wide_job(&[70, 33]), capability }
    }

    fn run(&self, name: &str, defects: &str, flags: &[&str]) -> Output {
        let cache = self.folder.path("cache");
        let mut variables = vec![("FTC_SIM_CAPABILITY", self.capability), ("FTC_CACHE", cache.to_str().unwrap())];
        variables.extend((!defects.is_empty()).then_some(("FTC_SIM_KERNELS", defects)));
        let machine = Machine { folder: &self.folder, variables: &variables };
        machine.ftc(&[&["run", &machine.write_spec(name, &QLORA)], flags].concat())
    }

    fn result(&self, name: &str) -> Run {
        Run::read(&self.folder.path(name))
    }

    fn launched(&self, name: &str, kernel: &str) -> bool {
        self.folder.profile(name)["ops"].get(kernel).is_some()
    }

    /// Those on the plain kernels stay.
    fn forget_verdicts_on_variants(&self) {
        let files = fs::read_dir(self.folder.path("cache/kernels/verdicts")).unwrap().map(|it| it.unwrap().path());
        files.filter(|file| fs::read(file).unwrap() != b"passed").for_each(|file| fs::remove_file(file).unwrap());
    }
}

#[test]
fn a_variant_that_is_wrong_slow_or_faulting_gives_way_to_the_plain_kernels() {
    let card = Card::new("9.0");
    card.run("plain", "", &["--kernels", "plain"]).succeeded();
    for (defect, reason) in
        [("wrong", "differs"), ("unstable", "bits vary"), ("slow", "times as fast"), ("fault", "its trial failed")]
    {
        card.forget_verdicts_on_variants();
        let defects = format!("{defect}:attention_grad_keys_wgmma,{defect}:adapter_grad");
        let log = card.run(defect, &defects, &[]).succeeded().stderr;
        for variant in ["wgmma-attention", "adapter-gradients"] {
            let note = log.lines().find(|line| line.contains(&format!("plain kernels run in place of `{variant}`")));
            assert!(note.is_some_and(|note| note.contains(reason)), "{defect}: {log}");
        }
        card.result("plain").assert_identical(&card.result(defect), defect);
    }
    let log = card.run("remembered", "", &[]).succeeded().stderr;
    assert!(log.contains("its trial failed"), "{log}");
}

#[test]
fn a_variant_that_hangs_is_given_up_until_there_is_more_time() {
    let card = Card::new("8.0");
    let log = card.run("job", "hang:adapter_grad", &["--timeout", "20"]).succeeded().stderr;
    assert!(log.contains("`adapter-gradients`") && log.contains("did not end within"), "{log}");
    let with_more_time = card.run("again", "", &["--kernels", "fast", "--profile"]).succeeded().stderr;
    assert!(card.launched("again", "adapter_grad"), "{with_more_time}");
}

#[test]
fn a_faster_variant_is_used_and_a_resumed_run_keeps_to_its_choice() {
    let card = Card::new("8.0");
    // These make the plain twin the slower.
    let slow = "slow:gemm_skinny,slow:gemm_square";
    card.run("whole", slow, &["--profile"]).succeeded();
    assert!(card.launched("whole", "adapter_grad"));
    card.run("parts", slow, &["--stop-after", "1"]).succeeded();
    card.forget_verdicts_on_variants();
    card.run("parts", "slow:adapter_grad", &["--resume", "--profile"]).succeeded();
    assert!(card.launched("parts", "adapter_grad"));
    card.result("whole").assert_identical(&card.result("parts"), "resumed");

    card.run("plain", slow, &["--kernels", "plain", "--profile"]).succeeded();
    assert!(!card.launched("plain", "adapter_grad"));
    card.result("plain").assert_close(&card.result("whole"), 0.05, "plain");
}

#[test]
fn a_wrong_plain_kernel_stops_the_run_before_the_weights_load() {
    let card = Card::new("8.0");
    for defect in ["dead:sgd", "wrong:gemm_skinny"] {
        let output = card.run("job", defect, &[]);
        assert!(!output.stderr.contains("loading weights"), "{}", output.stderr);
        let error = output.refusal();
        assert!(error.contains("disagrees with the CPU reference") && error.contains("ftc doctor"), "{error}");
    }
}

#[test]
fn a_run_says_when_the_library_takes_no_product() {
    let folder = &wide_job(&[70]);
    let cache = folder.path("cache");
    let machine =
        Machine { folder, variables: &[("FTC_SIM_CUBLASLT", "decline"), ("FTC_CACHE", cache.to_str().unwrap())] };
    for name in ["first", "second"] {
        let log = machine.ftc(&["run", &machine.write_spec(name, &[])]).succeeded().stderr;
        assert!(log.contains("cuBLASLt declines every product"), "{log}");
    }
}

#[test]
fn the_doctor_fails_a_library_that_takes_no_product() {
    let machine = Machine { folder: &Folder::empty(), variables: &[("FTC_SIM_CUBLASLT", "decline")] };
    let output = machine.ftc(&["doctor"]);
    assert!(output.stdout.contains("it declines every product"), "{}", output.stdout);
    output.refusal();
}
