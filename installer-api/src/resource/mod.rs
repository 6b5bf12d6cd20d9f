//! The API objects that users see: the StaticPodSet, its status and events, and OpenShift's kinds.

mod event;
mod openshift;
mod reason;
mod set;
mod status;
mod variable;

pub use self::event::Event;
pub use self::openshift::OperatorKind;
pub use self::reason::Reason;
pub use self::set::{
    Backoff, BackoffError, Canary, DeletionPolicy, InstallPolicy, OnFailure, StaticPodSet,
    StaticPodSetSpec, crd,
};
pub use self::status::{Condition, NodeStatus, RevisionPhase, RevisionStatus, Status};
pub use self::variable::{FromNode, NodeField, Variable};
