//! What other processes hand us: their variables, their files in `/proc`, and their locks.

use std::path::Path;
use std::sync::LazyLock;

use clsteer::cli::parsers::{Account, Leases, LockFile, Resolved, Scan, make_file, unit_in};
use clsteer::config::Rules;
use clsteer::policy::amd::OVERRIDE;
use clsteer::policy::env::RECORD;
use clsteer::policy::env_journal::{self, PRELOAD, SetBy};
use clsteer::sys::{Env, EnvDiff};

use super::{Scratch, Target, assert_printable};

pub const TARGETS: &[Target] = &[
    Target {
        name: "exported",
        check: record,
        seeds: &[
            r#"CLSTEER_EXPORTED={"boot":"b","changes":[{"name":"ROCR_VISIBLE_DEVICES","from":"1,0","to":"1","by":"login"},{"name":"HSA_OVERRIDE_GFX_VERSION","from":"1\u0030","by":"shell"}]}
ROCR_VISIBLE_DEVICES=1
HIP_VISIBLE_DEVICES=0,1"#,
            r#"CLSTEER_EXPORTED={"job":"7","changes":[{"name":"CUDA_VISIBLE_DEVICES","to":"GPU-1","by":"job"},{"name":"LD_PRELOAD","from":"a","to":"a:b","by":"job"}]}
SLURM_JOB_ID=7
CUDA_VISIBLE_DEVICES=GPU-1
LD_PRELOAD=a:b"#,
        ],
    },
    Target {
        name: "proc",
        check: proc_files,
        seeds: &[
            "Name:\ta\nUid:\t1000\t0\t0\t0\nGid:\t100\t0\t0\t0\nGroups:\t4 44 \n",
            "3:cpu:/\n1:name=systemd:/a.scope\n",
            "0::/user.slice/user@1000.service/app.slice/a@1.service/b\n",
        ],
    },
    Target {
        name: "lease",
        check: locks,
        seeds: &[
            "8 0 10000000000\n9 10400000000 3\n",
            "100000 103ffffffff 2\n100000 107fffffc18 1000\n100000 10bfffffffe 9\n100000 0 ffffffff\n",
        ],
    },
];

static SCAN: LazyLock<Scan> = LazyLock::new(|| {
    Scan::read(Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/machines/two-xtx.toml")))
        .unwrap()
});

/// The input is an environment, a variable a line.
fn record(bytes: &[u8]) {
    let mut env = Env::default();
    for line in String::from_utf8_lossy(bytes).split(['\n', '\0']) {
        line.split_once('=').inspect(|(name, value)| env.set(name, value));
    }
    let undo = |env: &Env| env_journal::undo(env, Some("b"), || SCAN.machine.gpus.clone());
    let undoing = undo(&env);
    for (name, value) in undoing.iter() {
        assert!(name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_'), "{name}");
        // No program can be started with such a value.
        assert!(!value.unwrap_or_default().as_encoded_bytes().contains(&0), "{value:?}");
    }

    // What we export next can be taken back.
    let (mut before, mut changes) = (env.with(&undoing), EnvDiff::default());
    changes.unset(OVERRIDE);
    changes.set(PRELOAD, before.get("A").unwrap_or("b"));
    let after = before.with(&env_journal::recorded(changes, SetBy::Shell, &before, Some("b")));
    let mut restored = after.with(&undo(&after));
    before.remove(RECORD);
    restored.remove(RECORD);
    assert_eq!(restored, before);
}

fn proc_files(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    if let Some((unit, _)) = unit_in(&text) {
        assert!(text.contains(&unit.to_string()));
    }
    // Root takes on this user, so it must be the real one, which comes first.
    if let Some(Account { user, .. }) = Account::from_proc_status(&text) {
        let ids = text.lines().find_map(|line| line.strip_prefix("Uid:")).unwrap();
        assert_eq!(ids.split_whitespace().next().unwrap().parse(), Ok(user.as_raw()));
    }
}

/// Any user can lock any bytes. A line is a region, and a start and a length within it.
fn locks(bytes: &[u8]) {
    const REGION: i64 = 1 << 41;
    let (scratch, mut env) = (Scratch::new(), Env::default());
    env.set("CLSTEER_LOCKS", scratch.root());
    make_file(scratch.root()).unwrap();
    let stranger = LockFile::open(scratch.root()).unwrap();
    for line in String::from_utf8_lossy(bytes).lines().take(16) {
        let numbers = line.split(' ').flat_map(|word| u64::from_str_radix(word, 16));
        let numbers: Vec<i64> = numbers.map(|number| (number % REGION as u64) as i64).collect();
        if let [region, start, length @ (1..)] = numbers[..] {
            let start = region % (1 << 21) * REGION + start;
            stranger.try_lock(&(start..start + length)).unwrap();
        }
    }
    let rules = Rules::default();
    let resolved = Resolved::new(&SCAN, &rules);
    let Leases { holders, waiters } = Leases::read(&resolved, &env);
    assert!(holders.keys().all(|&index| index < resolved.numbered().len()));
    for job in holders.values().chain(waiters.iter().map(|waiter| &waiter.job)) {
        assert_printable(&job.to_string(), 200);
    }
}
