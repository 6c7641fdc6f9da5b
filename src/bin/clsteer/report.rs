//! `clsteer report`

use clsteer::host::Variables;

use crate::failure::Result;
use crate::{output, survey, system};

pub fn report() -> Result {
    let mut survey = survey::thorough(&Variables::of_process())?;
    let private = Private::of_process();
    let libraries = survey.machine.platforms.iter_mut().map(|platform| &mut platform.library);
    for text in libraries.chain(survey.setup.iter_mut().flat_map(survey::Setup::free_texts)) {
        *text = private.remove_from(text);
    }
    let header = concat!(
        "# A machine as clsteer ",
        env!("CARGO_PKG_VERSION"),
        " saw it. Replay it with `clsteer list --machine FILE`.\n"
    );
    output::print(header.to_owned() + &output::escape_unprintable(&survey.to_text()?))
}

/// What would give away whose machine it is. It can turn up in paths and in drivers' messages.
struct Private {
    home: Option<String>,
    names: Vec<(String, &'static str)>,
}

impl Private {
    fn of_process() -> Self {
        let variable = |name| std::env::var(name).ok();
        let host = std::fs::read_to_string("/proc/sys/kernel/hostname")
            .unwrap_or_default()
            .trim()
            .to_owned();
        let short_host = host.split('.').next().map(str::to_owned);
        let hosts = [Some(host), short_host].into_iter().flatten().map(|name| (name, "HOST"));
        let users = ["USER", "LOGNAME", "SUDO_USER"]
            .map(variable)
            .into_iter()
            .chain([system::user_name(system::own_user())]);
        let names = hosts.chain(users.flatten().map(|name| (name, "USER")));
        Self {
            home: variable("HOME")
                .map(|home| home.trim_end_matches('/').to_owned())
                .filter(|home| !home.is_empty()),
            names: names.filter(|(name, _)| !name.is_empty()).collect(),
        }
    }

    fn remove_from(&self, text: &str) -> String {
        let text = self.home.as_ref().map_or(text.to_owned(), |home| replace_word(text, home, "~"));
        // Anyone's home directory, as a driver may be another user's build.
        let mut parts: Vec<&str> = text.split('/').collect();
        for nth in 1..parts.len().saturating_sub(1) {
            if parts[nth - 1] == "home" {
                parts[nth] = "USER";
            }
        }
        self.names
            .iter()
            .fold(parts.join("/"), |text, (name, blank)| replace_word(&text, name, blank))
    }
}

/// Replaces `word` where it is not part of a longer one: user `al` leaves `/usr/local` alone.
fn replace_word(text: &str, word: &str, blank: &str) -> String {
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
