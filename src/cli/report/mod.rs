//! `clsteer report`: writes a machine file, without what would tell whose machine it is.

use std::collections::BTreeSet;
use std::ops::Range;

use crate::gpu::{Hardware, Uuid};
use crate::sys::Env;

use crate::cli::context::Context;
use crate::cli::doctor::scan;
use crate::cli::error::Result;
use crate::cli::sys::{output, users};

const HEADER: &str = concat!(
    "# A machine as clsteer ",
    env!("CARGO_PKG_VERSION"),
    " saw it. Replay it with `clsteer list --machine FILE`.\n"
);

const PLACEHOLDER_NOTE: &str =
    "# Serial numbers and UUIDs are placeholders. `clsteer report --keep-ids` has the real ones.\n";

const UUID_SHAPE: &[u8] = b"xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx";

pub fn report(context: &Context, keeps_ids: bool) -> Result {
    let (mut scan, names) = scan::scan_as_invoker(context, |context, _, scan| {
        Ok((scan, PersonalNames::read(&context.env)))
    })?;
    for platform in &mut scan.platforms {
        platform.library = names.remove_from(&platform.library);
    }
    if let Some(setup) = &mut scan.setup {
        setup.map_free_texts(|text| names.remove_from(text));
    }
    let mut text = scan.to_text()?;
    if !keeps_ids {
        text = PLACEHOLDER_NOTE.to_owned() + &with_placeholder_ids(&text, &scan.machine.hardware);
    }
    output::print(HEADER.to_owned() + &output::escape_unprintable(&text))
}

/// The names of the user, the home directory and the host, which paths and messages may contain.
struct PersonalNames {
    home: String,
    hosts: Vec<String>,
    users: Vec<String>,
}

impl PersonalNames {
    fn read(env: &Env) -> Self {
        let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
        let short_host = host.split('.').next().unwrap_or_default();
        let from_env = ["USER", "LOGNAME", "SUDO_USER"].map(|name| env.text(name));
        Self {
            home: env.text("HOME").unwrap_or_default().trim_end_matches('/').to_owned(),
            hosts: vec![host.trim().to_owned(), short_host.trim().to_owned()],
            users: from_env
                .into_iter()
                .flatten()
                .chain(users::user_name(users::own_id()))
                .collect(),
        }
    }

    fn remove_from(&self, text: &str) -> String {
        let text = replace_word(text, &self.home, "~");
        // Anyone's home directory, as a driver may be another user's build.
        let mut parts: Vec<&str> = text.split('/').collect();
        for nth in 1..parts.len().saturating_sub(1) {
            if parts[nth - 1] == "home" {
                parts[nth] = "USER";
            }
        }
        let mut text = parts.join("/");
        for host in &self.hosts {
            text = replace_word(&text, host, "HOST");
        }
        for user in &self.users {
            text = replace_word(&text, user, "USER");
        }
        text
    }
}

/// Replaces `word` where it is not part of a longer one: user `al` leaves `/usr/local` alone.
fn replace_word(text: &str, word: &str, blank: &str) -> String {
    if word.is_empty() {
        return text.to_owned();
    }
    let (mut result, mut done) = (String::new(), 0);
    for (start, _) in text.match_indices(word) {
        let end = start + word.len();
        if !text[..start].ends_with(char::is_alphanumeric)
            && !text[end..].starts_with(char::is_alphanumeric)
        {
            result.extend([&text[done..start], blank]);
            done = end;
        }
    }
    result + &text[done..]
}

/// Replaces the serial numbers and UUIDs in a machine file's text.
///
/// A visibility mask may name a GPU by a prefix of its id, and ids break ties in the order. So the
/// placeholders share prefixes and sort just as the ids do. They tell nothing else about them.
fn with_placeholder_ids(text: &str, hardware: &Hardware) -> String {
    let mentions = mentions_in(&text.to_ascii_lowercase(), hardware);
    let ids: Vec<String> = mentions.iter().map(|at| digits_of(&text[at.clone()])).collect();
    let mut result = text.to_owned();
    for at in mentions {
        result.replace_range(at.clone(), &placeholder(&text[at], &ids));
    }
    result
}

fn digits_of(mention: &str) -> String {
    mention.replace('-', "").to_ascii_lowercase()
}

/// Replaces each digit by its rank among the digits that follow the same prefix in any of `ids`.
/// Dashes and case stay, as they decide whether a runtime accepts the spelling.
fn placeholder(mention: &str, ids: &[String]) -> String {
    let replace = |(place, character): (usize, char)| {
        let (start, own) = (digits_of(&mention[..place]), character.to_ascii_lowercase());
        let following = ids.iter().filter_map(|id| id.strip_prefix(&start)?.chars().next());
        let higher = following.filter(|&other| other > own).collect::<BTreeSet<char>>().len();
        if character == '-' { character } else { char::from(b"fedcba9876543210"[higher]) }
    };
    let placeholder: String = mention.char_indices().map(replace).collect();
    if mention.contains(char::is_uppercase) { placeholder.to_uppercase() } else { placeholder }
}

/// The ranges of a lower-case text that hold an id, or a prefix of one. They do not overlap.
fn mentions_in(text: &str, hardware: &Hardware) -> Vec<Range<usize>> {
    let mut found = uuids_in(text);
    // A driver's message may have an id with no dash and no label.
    let mut bare: Vec<String> = found.iter().map(|at| digits_of(&text[at.clone()])).collect();
    bare.extend(hardware.kfd.iter().filter_map(|node| Some(node.unique_id?.to_string())));
    for id in bare {
        found.extend(text.match_indices(&id).map(|(start, _)| start..start + id.len()));
    }
    found.extend(labelled_ids_in(text));
    found.retain(|at| !text[at.clone()].parse().is_ok_and(is_an_address));
    found.sort_by_key(|at| (at.start, usize::MAX - at.end));
    found.dedup_by(|later, earlier| later.start < earlier.end);
    found
}

fn uuids_in(text: &str) -> Vec<Range<usize>> {
    let matches = |(byte, shape): (&u8, &u8)| {
        if *shape == b'x' { byte.is_ascii_hexdigit() } else { byte == shape }
    };
    let windows = text.as_bytes().windows(UUID_SHAPE.len()).enumerate();
    let uuids = windows.filter(|(_, window)| window.iter().zip(UUID_SHAPE).all(matches));
    uuids.map(|(start, _)| start..start + UUID_SHAPE.len()).collect()
}

/// The ids after `GPU-` or `MIG-`, be they this machine's or not.
fn labelled_ids_in(text: &str) -> impl Iterator<Item = Range<usize>> {
    let labels = text.match_indices("gpu-").chain(text.match_indices("mig-"));
    labels.filter_map(|(place, label)| {
        let start = place + label.len();
        let rest = text[start..].trim_start_matches(|c: char| c.is_ascii_hexdigit() || c == '-');
        let at = start..text.len() - rest.len();
        // Neither `amdgpu-6.4` nor `GPU-based` has an id.
        let is_a_word = text[..place].ends_with(char::is_alphanumeric)
            || (rest.starts_with(char::is_alphabetic)
                && !text[at.clone()].contains(char::is_numeric));
        (!is_a_word).then_some(at)
    })
}

/// Whether a UUID is just a PCI address, as Mesa's is for an AMD GPU. It must stay, as it shows that
/// two drivers have the same GPU.
fn is_an_address(uuid: Uuid) -> bool {
    let [_domain, bus, device, function]: [u32; 4] = bytemuck::cast(uuid.0);
    bus < 256 && device < 32 && function < 8
}
