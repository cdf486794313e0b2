// Package secret reads the drivers' credentials, and keeps them out of errors.
package secret

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/internal/kube"
)

// Data is the content of a Secret.
type Data map[string]string

// CheckName refuses a reference that lacks a part.
func CheckName(name types.NamespacedName) error {
	if name.Namespace == "" || name.Name == "" {
		return fmt.Errorf("the Secret %q needs both a namespace and a name", name)
	}
	return nil
}

// Read returns the Secret as it is now, so that a rotation needs no restart.
func Read(ctx context.Context, c *kube.Client, name types.NamespacedName) (Data, error) {
	found, err := kube.Secrets.Get(ctx, c, name.Namespace, name.Name)
	if err != nil {
		return nil, err
	}
	if found == nil {
		return nil, fmt.Errorf("the Secret %s does not exist", name)
	}
	data := Data{}
	for key, value := range found.Data {
		data[key] = string(value)
	}
	return data, nil
}

// Redact hides every value of the Secret in a text that a device produced.
func (d Data) Redact(text string) string {
	var values []string
	for _, value := range d {
		if value = strings.TrimSpace(value); value != "" {
			values = append(values, value)
		}
	}
	// One value may start with another.
	slices.SortFunc(values, func(a, b string) int { return cmp.Compare(len(b), len(a)) })
	var pairs []string
	for _, value := range values {
		pairs = append(pairs, value, "[redacted]")
	}
	return strings.NewReplacer(pairs...).Replace(text)
}

// RedactError is Redact for an error. One that held a secret loses its chain,
// which holds it too.
func (d Data) RedactError(err error) error {
	if err == nil {
		return nil
	}
	if text := d.Redact(err.Error()); text != err.Error() {
		return errors.New(text)
	}
	return err
}
