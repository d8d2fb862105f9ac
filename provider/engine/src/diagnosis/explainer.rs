//! The messages on stderr: one for each cause.

use std::fmt::Display;
use std::hash::{Hash, Hasher};
use std::time::Duration;

use rustc_hash::{FxHashSet, FxHasher};
use softverbs_transport::Time;
use softverbs_wire::Qpn;

use super::last_words;
use crate::{Verb, clock, stderr};

/// How long a program gets to show that a failure was no surprise to it.
const HOLD: Duration = Duration::from_secs(1);
/// Peers can cause messages, so there is an end to them.
const MOST_CAUSES: usize = 200;

/// What has to succeed for a held explanation to be dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subject {
    Verb(Verb),
    Qp(Qpn),
}

#[derive(Debug)]
struct Held {
    subject: Subject,
    cause: u64,
    text: String,
    due: Time,
}

#[derive(Debug)]
pub struct Explainer {
    is_quiet: bool,
    said: FxHashSet<u64>,
    /// In the order of their deadlines.
    held: Vec<Held>,
    pub has_news: bool,
}

/// Texts that differ only in their numbers and addresses have the same cause.
fn cause_of(text: &str) -> u64 {
    let mut hasher = FxHasher::default();
    text.split(' ').filter(|word| !word.contains(|c: char| c.is_ascii_digit())).for_each(|word| word.hash(&mut hasher));
    hasher.finish()
}

impl Explainer {
    pub fn new(is_quiet: bool) -> Explainer {
        Explainer { is_quiet, said: FxHashSet::default(), held: Vec::new(), has_news: false }
    }

    pub fn say(&mut self, text: impl Display) {
        if !self.is_quiet {
            self.insist(text);
        }
    }

    /// Says it even under `--quiet`.
    pub fn insist(&mut self, text: impl Display) {
        let text = text.to_string();
        if self.said.len() < MOST_CAUSES && self.said.insert(cause_of(&text)) {
            stderr::print_str(&text);
        }
    }

    /// Says it in a second, at exit or at a crash, unless it is withdrawn first.
    pub fn hold(&mut self, subject: Subject, text: impl Display) {
        if self.is_quiet || self.held.len() >= MOST_CAUSES {
            return;
        }
        let text = text.to_string();
        let cause = cause_of(&text);
        if !self.said.contains(&cause) && !self.held.iter().any(|held| held.subject == subject && held.cause == cause) {
            self.held.push(Held { subject, cause, text, due: clock::now() + HOLD });
            self.has_news = true;
            last_words::watch_for_abort();
        }
    }

    pub fn withdraw(&mut self, subject: Subject) {
        for held in self.held.extract_if(.., |held| held.subject == subject) {
            // The program is probing, and its last probe may well be a failure.
            if matches!(subject, Subject::Verb(_)) {
                self.said.insert(held.cause);
            }
        }
    }

    pub fn held_texts(&self) -> impl Iterator<Item = &str> {
        self.held.iter().map(|held| held.text.as_str())
    }

    pub fn next_due(&self) -> Option<Time> {
        self.held.first().map(|held| held.due)
    }

    #[inline]
    pub fn say_overdue(&mut self, now: Time) {
        while self.next_due().is_some_and(|due| due <= now) {
            let held = self.held.remove(0);
            self.say(held.text);
        }
    }
}
