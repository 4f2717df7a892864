//! Matches the parts of an edited flow to the parts that it had before.

/// Where a step or a branch leads.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(super) struct Destinations {
    pub subscriber: String,
    /// This is empty for a step, and for a branch without a filter.
    pub filter: String,
    /// This is empty for a step, and for a branch without a reply.
    pub reply: String,
}

/// Returns, for each new part, the index of the old part that it matches, or `None` if it was
/// added.
pub(super) fn match_parts(old: &[Destinations], new: &[Destinations]) -> Vec<Option<usize>> {
    let mut matches = common_subsequence(old, new);
    // Match the parts that were moved.
    for index in 0..new.len() {
        let moved = (0..old.len())
            .find(|&old_index| old[old_index] == new[index] && is_free(&matches, old_index));
        matches[index] = matches[index].or(moved);
    }
    // Match the parts whose reply changed, and then those whose filter changed.
    match_unique(old, new, &mut matches, |part| [&part.subscriber, &part.filter]);
    match_unique(old, new, &mut matches, |part| [&part.subscriber, &part.subscriber]);
    // Match the parts whose address changed, if they lie between the same neighbours as before.
    let known = matches.clone();
    for index in (0..new.len()).filter(|&new_index| known[new_index].is_none()) {
        let after_previous = match index.checked_sub(1) {
            Some(previous) => known[previous].map(|old_index| old_index + 1),
            None => Some(0),
        };
        let next = known.get(index + 1).copied().unwrap_or(Some(old.len()));
        matches[index] = after_previous.filter(|&old_index| {
            next == Some(old_index + 1)
                && is_free(&known, old_index)
                && (&old[old_index].filter, &old[old_index].reply)
                    == (&new[index].filter, &new[index].reply)
        });
    }
    matches
}

/// Whether the part at `index` is on the same side of every other matched part as before.
pub(super) fn keeps_relative_order(matches: &[Option<usize>], index: usize) -> bool {
    matches[index].is_some_and(|old| {
        let mut others = matches.iter().enumerate();
        others.all(|(other, was)| was.is_none_or(|was| (other < index) == (was < old)))
    })
}

/// Matches the unmatched parts that agree in `key`. If either side has two candidates, they are
/// left unmatched.
fn match_unique(
    old: &[Destinations],
    new: &[Destinations],
    matches: &mut [Option<usize>],
    key: fn(&Destinations) -> [&String; 2],
) {
    for (index, part) in new.iter().enumerate() {
        let old_candidates = (0..old.len())
            .filter(|&old_index| is_free(matches, old_index) && key(&old[old_index]) == key(part));
        let new_candidates = (0..new.len())
            .filter(|&new_index| matches[new_index].is_none() && key(&new[new_index]) == key(part));
        if let Some(old_index) = only(old_candidates)
            && only(new_candidates) == Some(index)
        {
            matches[index] = Some(old_index);
        }
    }
}

/// Matches the longest common subsequence, so that a destination which occurs twice is matched in
/// order.
fn common_subsequence(old: &[Destinations], new: &[Destinations]) -> Vec<Option<usize>> {
    let mut length = vec![vec![0_usize; new.len() + 1]; old.len() + 1];
    for i in (0..old.len()).rev() {
        for j in (0..new.len()).rev() {
            length[i][j] = if old[i] == new[j] {
                length[i + 1][j + 1] + 1
            } else {
                length[i + 1][j].max(length[i][j + 1])
            };
        }
    }
    let (mut matches, mut i, mut j) = (vec![None; new.len()], 0, 0);
    while i < old.len() && j < new.len() {
        if old[i] == new[j] {
            matches[j] = Some(i);
            (i, j) = (i + 1, j + 1);
        } else if length[i + 1][j] >= length[i][j + 1] {
            i += 1;
        } else {
            j += 1;
        }
    }
    matches
}

fn is_free(matches: &[Option<usize>], old: usize) -> bool {
    !matches.contains(&Some(old))
}

fn only(mut all: impl Iterator<Item = usize>) -> Option<usize> {
    all.next().filter(|_| all.next().is_none())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each word is `subscriber[:filter[:reply]]`. `+` in the result is a new part.
    fn matched(old: &str, new: &str) -> String {
        let parse = |words: &str| -> Vec<Destinations> {
            let part = |word: &str| {
                let mut fields = word.split(':').map(String::from);
                let [subscriber, filter, reply] =
                    [(); 3].map(|()| fields.next().unwrap_or_default());
                Destinations { subscriber, filter, reply }
            };
            words.split_whitespace().map(part).collect()
        };
        let matches = match_parts(&parse(old), &parse(new));
        matches.iter().map(|old| old.map_or("+".into(), |index| index.to_string())).collect()
    }

    #[test]
    fn parts_are_matched_by_destination_and_mended_only_where_that_is_plain() {
        for (old, new, expected) in [
            ("", "a b", "++"),
            ("a b", "a b", "01"),
            ("a b", "x a b", "+01"),
            ("a b c", "b c", "12"),
            ("a b c", "c a b", "201"),
            ("a", "x", "0"),
            ("a b c", "a x c", "012"),
            ("a b c", "x b y", "012"),
            ("a b c", "a x y", "0++"),
            ("a b", "x y b", "++1"),
            ("a b c", "c x a", "2+0"),
            ("log a log", "a log", "12"),
            ("eu:f us:g", "eu:h us:g", "01"),
            ("eu:f us:g", "asia:f us:g", "01"),
            ("eu:f us:g", "asia:h us:g", "+1"),
            ("a:f a:g", "a:g", "1"),
            ("a:f a:g", "a:h", "+"),
            ("a::r a::s", "a::s", "1"),
            ("a:f:r a:g:r", "a:g:s a:f:s", "10"),
            ("eu::r", "asia::s", "+"),
        ] {
            assert_eq!(matched(old, new), expected, "{old} to {new}");
        }
    }

    #[test]
    fn a_part_loses_its_place_only_when_another_crosses_it() {
        let matches = [None, Some(0), Some(3), Some(2), Some(5)];
        let kept = [0, 1, 2, 3, 4].map(|index| keeps_relative_order(&matches, index));
        assert_eq!(kept, [false, true, false, false, true]);
    }
}
