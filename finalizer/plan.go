package finalizer

import (
	"errors"
	"fmt"
	"slices"
	"strings"
)

// Stage is one step of a Plan. It is complete when a live read shows each of its
// finalizers removed, and each object that it awaits gone.
type Stage struct {
	// Name is unique in the plan.
	Name string
	// After names stages that must come first, wherever they are listed. It
	// lets several parties contribute to one plan.
	After []string
	// Guard is checked just before each removal. It is required if any of the
	// finalizers is another controller's.
	Guard Guard
	// Remove lists the finalizers to remove. The host's own and holds go as by
	// Editor.Remove, and others as by Editor.Override.
	Remove []Removal
	// Await lists objects that must have gone. A plan deletes nothing.
	Await []Object
}

// Removal is one finalizer on one object.
type Removal struct {
	Object    Object
	Finalizer string
}

// Plan is an order in which to remove finalizers across objects. It is
// immutable and records no progress: each Editor.Step reads that from the
// objects, so any process that builds the same plan can carry on.
type Plan struct{ stages []Stage }

// NewPlan puts the stages in order: as listed, except where After says
// otherwise. It refuses a plan that repeats itself or could never finish.
func NewPlan(stages ...Stage) (*Plan, error) {
	if len(stages) == 0 {
		return nil, errors.New("the plan has no stage")
	}
	own := make([]Stage, len(stages))
	for i, stage := range stages {
		if err := stage.validate(); err != nil {
			return nil, fmt.Errorf("stage %d (%q): %w", i+1, stage.Name, err)
		}
		if slices.ContainsFunc(own[:i], named(stage.Name)) {
			return nil, fmt.Errorf("two stages are named %q", stage.Name)
		}
		stage.After, stage.Remove, stage.Await = slices.Clone(stage.After), slices.Clone(stage.Remove), slices.Clone(stage.Await)
		own[i] = stage
	}
	ordered, err := order(own)
	if err == nil {
		err = checkObjects(ordered)
	}
	if err != nil {
		return nil, err
	}
	return &Plan{stages: ordered}, nil
}

func (s Stage) validate() error {
	switch {
	case s.Name == "":
		return errors.New("it has no name")
	case len(s.Remove) == 0 && len(s.Await) == 0:
		return errors.New("it removes nothing and awaits nothing")
	case len(s.Remove) == 0 && s.Guard.Check != nil:
		return errors.New("it removes nothing, so its guard would never be checked")
	}
	var errs []error
	for _, removal := range s.Remove {
		errs = append(errs, removal.Object.validate(), validateName(removal.Finalizer))
	}
	for _, obj := range s.Await {
		errs = append(errs, obj.validate())
	}
	return errors.Join(errs...)
}

func named(name string) func(Stage) bool {
	return func(stage Stage) bool { return stage.Name == name }
}

// order takes the stages as listed, placing before each the ones that it comes after.
func order(stages []Stage) ([]Stage, error) {
	var ordered []Stage
	var place func(stage Stage, path []string) error
	place = func(stage Stage, path []string) error {
		if slices.ContainsFunc(ordered, named(stage.Name)) {
			return nil
		}
		if start := slices.Index(path, stage.Name); start >= 0 {
			return fmt.Errorf("the stages form a cycle: %s after %s", strings.Join(path[start:], " after "), stage.Name)
		}
		for _, name := range stage.After {
			earlier := slices.IndexFunc(stages, named(name))
			if earlier < 0 {
				return fmt.Errorf("stage %q comes after %q, which is not in the plan", stage.Name, name)
			}
			if err := place(stages[earlier], append(path, stage.Name)); err != nil {
				return err
			}
		}
		ordered = append(ordered, stage)
		return nil
	}
	for _, stage := range stages {
		if err := place(stage, nil); err != nil {
			return nil, err
		}
	}
	return ordered, nil
}

// checkObjects refuses work that is listed twice, and a wait for an object that
// a later stage's finalizer keeps. Objects are compared by UID, as one can be
// reached through several versions of its resource.
func checkObjects(ordered []Stage) error {
	removedBy, awaitedBy := map[finalizerKey]string{}, map[string]string{}
	for _, stage := range ordered {
		for _, removal := range stage.Remove {
			if first, ok := removedBy[removal.key()]; ok {
				return fmt.Errorf("finalizer %s of %s is removed twice: by stages %q and %q", removal.Finalizer, removal.Object.ref(), first, stage.Name)
			}
			if first, ok := awaitedBy[string(removal.Object.UID)]; ok {
				return fmt.Errorf("the stages form a cycle: %q awaits %s, whose finalizer %s stays until %q", first, removal.Object.ref(), removal.Finalizer, stage.Name)
			}
			removedBy[removal.key()] = stage.Name
		}
		for _, obj := range stage.Await {
			if first, ok := awaitedBy[string(obj.UID)]; ok {
				return fmt.Errorf("%s is awaited twice: by stages %q and %q", obj.ref(), first, stage.Name)
			}
			awaitedBy[string(obj.UID)] = stage.Name
		}
	}
	return nil
}

type finalizerKey struct{ uid, name string }

func (r Removal) key() finalizerKey { return finalizerKey{string(r.Object.UID), r.Finalizer} }
