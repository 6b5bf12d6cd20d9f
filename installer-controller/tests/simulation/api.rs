//! The simulated API server.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::sync::Arc;

use installer_api::manifest::Content;
use installer_api::{Revision, Time};
use installer_controller::Status;
use installer_controller::plan::{Nodes, Pods};

use crate::history::{MAX_LAG, Quality, Second};

/// One kind of object, with its recent versions for caches that lag.
pub struct Versioned<T>(VecDeque<(Second, u64, Rc<T>)>);

impl<T: Clone> Versioned<T> {
    fn new(value: T) -> Self {
        Self([(0, 1, Rc::new(value))].into())
    }

    pub fn get(&self) -> &T {
        &self.0.back().unwrap().2
    }

    pub fn version(&self) -> u64 {
        self.0.back().unwrap().1
    }

    pub fn change(&mut self, now: Second) -> &mut T {
        while self
            .0
            .get(1)
            .is_some_and(|(since, ..)| since + MAX_LAG < now)
        {
            self.0.pop_front();
        }
        let (since, version, value) = self.0.pop_back().unwrap();
        if since < now {
            self.0.push_back((since, version, value.clone()));
        }
        self.0.push_back((now, version + 1, value));
        Rc::make_mut(&mut self.0.back_mut().unwrap().2)
    }

    /// The version and value at `time`. A cache that jumps to it misses the changes in between.
    pub fn at(&self, time: Second) -> (u64, Rc<T>) {
        let (_, version, value) = self
            .0
            .iter()
            .rfind(|(since, ..)| *since <= time)
            .or(self.0.front())
            .unwrap();
        (*version, value.clone())
    }

    /// After a restore every watch lists again, so no cache can still show what came before.
    fn restore(&mut self, value: T, now: Second) {
        self.0 = [(now, self.version() + 1, Rc::new(value))].into();
    }
}

/// What the pod's one input holds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Release {
    pub serial: u32,
    pub quality: Quality,
}

/// The resource. Its spec and its status share one resourceVersion.
#[derive(Clone, Default)]
pub struct Resource {
    pub spec: Spec,
    pub status: Status,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Spec {
    /// The serial of the release that is wanted. It is also the version to claim.
    pub release: u32,
    pub pinned: Option<Revision>,
    pub paused: bool,
    pub skips_unreachable: bool,
    pub retry_through: Option<Time>,
}

/// The revisions' ConfigMaps, by name.
pub type ConfigMaps = BTreeMap<String, Arc<Content>>;

pub struct Api {
    pub resource: Versioned<Resource>,
    pub nodes: Versioned<Nodes>,
    pub pods: Versioned<Pods>,
    pub configmaps: Versioned<ConfigMaps>,
    backup: Option<(Resource, Pods, ConfigMaps)>,
}

impl Api {
    pub fn new() -> Self {
        Self {
            resource: Versioned::new(Resource::default()),
            nodes: Versioned::new(Nodes::new()),
            pods: Versioned::new(Pods::new()),
            configmaps: Versioned::new(ConfigMaps::new()),
            backup: None,
        }
    }

    pub fn status(&self) -> &Status {
        &self.resource.get().status
    }

    pub fn spec(&self) -> &Spec {
        &self.resource.get().spec
    }

    pub fn versions(&self) -> [u64; 4] {
        [
            self.resource.version(),
            self.nodes.version(),
            self.pods.version(),
            self.configmaps.version(),
        ]
    }

    pub fn back_up(&mut self) {
        self.backup = Some((
            self.resource.get().clone(),
            self.pods.get().clone(),
            self.configmaps.get().clone(),
        ));
    }

    /// Returns whether there was a backup. Nodes are left as they are, since kubelets register again at once.
    pub fn restore(&mut self, now: Second) -> bool {
        let Some((resource, mut pods, configmaps)) = self.backup.clone() else {
            return false;
        };
        pods.retain(|node, _| self.nodes.get().contains_key(node));
        self.resource.restore(resource, now);
        self.pods.restore(pods, now);
        self.configmaps.restore(configmaps, now);
        self.nodes.restore(self.nodes.get().clone(), now);
        true
    }
}
