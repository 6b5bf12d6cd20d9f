//! The output of `--watch`.

use std::collections::HashSet;

use console::Term;

use super::view::View;
use crate::plugin::Result;
use crate::plugin::output::print;

/// Redraws in place on a terminal, and adds the lines that are new in a pipe.
#[derive(Default)]
pub struct Screen {
    height: usize,
    shown: HashSet<String>,
}

impl Screen {
    pub fn has_drawn(&self) -> bool {
        self.height > 0 || !self.shown.is_empty()
    }

    pub fn draw(&mut self, views: &[View]) -> Result<()> {
        let terminal = Term::stdout();
        let Some((rows, columns)) = terminal
            .size_checked()
            .map(|(rows, columns)| (usize::from(rows), usize::from(columns)))
        else {
            let lines: Vec<String> = views.iter().flat_map(View::lines).collect();
            print(
                &lines
                    .iter()
                    .filter(|line| !self.shown.contains(*line))
                    .map(String::as_str)
                    .collect::<String>(),
            )?;
            self.shown = lines.into_iter().collect();
            return Ok(());
        };
        let page: String = views
            .iter()
            .map(|view| view.page((rows / views.len()).saturating_sub(10).max(3)))
            .collect();
        terminal.clear_last_lines(self.height)?;
        self.height = page
            .lines()
            .map(|line| console::measure_text_width(line).div_ceil(columns).max(1))
            .sum();
        print(&page)
    }
}
