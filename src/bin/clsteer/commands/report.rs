//! `clsteer report`

use clsteer::host::Variables;

use crate::context::Context;
use crate::doctor::surveying;
use crate::failure::Result;
use crate::render::output;
use crate::survey;
use crate::system::users;

const HEADER: &str = concat!(
    "# A machine as clsteer ",
    env!("CARGO_PKG_VERSION"),
    " saw it. Replay it with `clsteer list --machine FILE`.\n"
);

const STAND_INS: &str =
    "# Serial numbers and UUIDs are stand-ins. `clsteer report --keep-ids` has the real ones.\n";

pub fn report(context: &Context, keeps_ids: bool) -> Result {
    let (mut survey, names) = surveying::with_users_scan(context, |context, _, survey| {
        Ok((survey, PersonalNames::of(&context.variables)))
    })?;
    for platform in &mut survey.platforms {
        platform.library = names.remove_from(&platform.library);
    }
    if let Some(setup) = &mut survey.setup {
        setup.map_free_texts(|text| names.remove_from(text));
    }
    let mut text = survey.to_text()?;
    if !keeps_ids {
        text = STAND_INS.to_owned() + &survey::with_stand_ins(&text, &survey.machine.hardware);
    }
    output::print(HEADER.to_owned() + &output::escape_unprintable(&text))
}

/// What would give away whose machine it is. It can turn up in paths and in drivers' messages.
struct PersonalNames {
    home: String,
    hosts: Vec<String>,
    users: Vec<String>,
}

impl PersonalNames {
    fn of(variables: &Variables) -> Self {
        let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
        let short_host = host.split('.').next().unwrap_or_default();
        let from_variables = ["USER", "LOGNAME", "SUDO_USER"].map(|name| variables.text(name));
        Self {
            home: variables.text("HOME").unwrap_or_default().trim_end_matches('/').to_owned(),
            hosts: vec![host.trim().to_owned(), short_host.trim().to_owned()],
            users: from_variables
                .into_iter()
                .flatten()
                .chain(users::name_of(users::own_id()))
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
