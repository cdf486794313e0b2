package main

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/pflag"

	"github.com/belay-k8s/belay/cancellation/migration"
	"github.com/belay-k8s/belay/examples/internal/operations"
)

const (
	allMigrationRoles = "migration"
	roleTeardown      = "teardown"
	roleEvacuation    = "evacuation"
	roleBackup        = "backup"
	roleFailover      = "failover"
	roleStatus        = "status"
)

var (
	migrationRoles = []string{string(migration.Owner), string(migration.Compute), string(migration.Storage)}
	allRoles       = slices.Concat(migrationRoles, []string{roleTeardown, roleEvacuation, roleBackup}, operations.Names(), []string{roleFailover, roleStatus})
)

func roleNames() string {
	return fmt.Sprintf("%s (%q is the first three)", strings.Join(allRoles, ", "), allMigrationRoles)
}

// parseRoles returns each role once, in a fixed order.
func parseRoles(names []string) ([]string, error) {
	var chosen []string
	for _, name := range names {
		switch role := strings.ToLower(strings.TrimSpace(name)); {
		case role == allMigrationRoles:
			chosen = append(chosen, migrationRoles...)
		case slices.Contains(allRoles, role):
			chosen = append(chosen, role)
		default:
			return nil, fmt.Errorf("--roles: no role is called %q; choose from %s", name, roleNames())
		}
	}
	if len(chosen) == 0 {
		return nil, errors.New("--roles is empty; choose from " + roleNames())
	}
	return slices.DeleteFunc(slices.Clone(allRoles), func(role string) bool { return !slices.Contains(chosen, role) }), nil
}

// timeoutFlag follows an operation's name in that of its flag.
const timeoutFlag = "-timeout"

// flagRoles says which role heeds each flag that only one does.
var flagRoles = map[string]string{
	"migration-timeout":  string(migration.Owner),
	"node-down-timeout":  string(migration.Owner),
	"abort-timeout":      string(migration.Owner),
	"strict":             string(migration.Owner),
	"remove-finalizers":  roleTeardown,
	"finalizer-grace":    roleTeardown,
	"abort-repeats":      roleEvacuation,
	"move-external":      roleEvacuation,
	"backup-timeout":     roleBackup,
	"delete-restored-vm": roleBackup,
}

// checkHeeded refuses a flag that would silently do nothing.
func checkHeeded(flags *pflag.FlagSet, roles []string) (err error) {
	flags.Visit(func(flag *pflag.Flag) {
		role := flagRoles[flag.Name]
		if row, ok := operations.Named(strings.TrimSuffix(flag.Name, timeoutFlag)); ok {
			role = row.Name
		}
		if role != "" && !slices.Contains(roles, role) {
			err = fmt.Errorf("--%s has no effect unless --roles has %s", flag.Name, role)
		}
	})
	return err
}
