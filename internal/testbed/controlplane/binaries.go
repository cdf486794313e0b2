package controlplane

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/belay-k8s/belay/internal/testbed/checkout"
	"github.com/belay-k8s/belay/internal/testbed/process"
)

const (
	condaVersion  = "1.34.3"
	sourceVersion = "1.34.4" // What source/go.mod requires.
)

var programs = []string{"etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubectl"}

// Binaries returns a folder that holds etcd, the three Kubernetes servers and
// kubectl. It installs them into the user's cache the first time.
//
//	BELAY_TESTBED_BIN     a folder that already has them
//	BELAY_TESTBED_SOURCE  "conda" or "build"; by default the first that works
//	BELAY_TESTBED_K8S     the Kubernetes version to take from conda-forge
func Binaries(ctx context.Context) (string, error) {
	if dir := os.Getenv("BELAY_TESTBED_BIN"); dir != "" {
		if err := checkPrograms(dir); err != nil {
			return "", fmt.Errorf("BELAY_TESTBED_BIN: %w", err)
		}
		return filepath.Abs(dir)
	}
	version := strings.TrimPrefix(os.Getenv("BELAY_TESTBED_K8S"), "v")
	switch source := os.Getenv("BELAY_TESTBED_SOURCE"); source {
	case "conda":
		return fromConda(ctx, version)
	case "build":
		return fromSource(ctx, version)
	case "":
		dir, condaErr := fromConda(ctx, version)
		if condaErr == nil || ctx.Err() != nil {
			return dir, condaErr
		}
		dir, err := fromSource(ctx, version)
		if err != nil {
			return "", errors.Join(condaErr, err)
		}
		return dir, nil
	default:
		return "", fmt.Errorf(`BELAY_TESTBED_SOURCE is %q: want "conda" or "build"`, source)
	}
}

func checkPrograms(dir string) error {
	for _, program := range programs {
		if _, err := os.Stat(filepath.Join(dir, program)); err != nil {
			return err
		}
	}
	return nil
}

func fromConda(ctx context.Context, version string) (string, error) {
	version = cmp.Or(version, condaVersion)
	return cached("conda-"+version, func(dir string) error {
		if _, err := exec.LookPath("micromamba"); err != nil {
			return err
		}
		fmt.Fprintf(os.Stderr, "Installing Kubernetes %s and etcd from conda-forge into %s.\n", version, dir)
		return run(ctx, nil, "micromamba", "create", "--yes", "--quiet", "--prefix", dir, "--channel", "conda-forge",
			"kubernetes-server="+version, "kubernetes-client="+version, "etcd")
	})
}

func fromSource(ctx context.Context, version string) (string, error) {
	if version != "" && version != sourceVersion {
		return "", fmt.Errorf("BELAY_TESTBED_K8S is %s, but only %s is built from source", version, sourceVersion)
	}
	return cached("build-"+sourceVersion, func(dir string) error {
		module, err := checkout.Path("internal/testbed/controlplane/source")
		if err != nil {
			return err
		}
		fmt.Fprintf(os.Stderr, "Building Kubernetes %s and etcd from source into %s.\n"+
			"This happens once, and takes about 11 CPU-minutes. With micromamba on the PATH it takes seconds.\n", sourceVersion, dir)
		number := strings.Split(sourceVersion, ".")
		const set = " -X k8s.io/component-base/version."
		flags := "-s -w" + set + "gitVersion=v" + sourceVersion + set + "gitMajor=" + number[0] + set + "gitMinor=" + number[1]
		bin := filepath.Join(dir, "bin")
		env := []string{"CGO_ENABLED=0", "GOWORK=off"}
		if err := run(ctx, env, "go", "build", "-C", module, "-mod=readonly", "-buildvcs=false", "-ldflags", flags, "-o", bin+"/", "tool"); err != nil {
			return err
		}
		return os.Rename(filepath.Join(bin, "server"), filepath.Join(bin, "etcd"))
	})
}

// cached runs install unless it has succeeded before. Test packages that start
// together take turns.
func cached(name string, install func(dir string) error) (string, error) {
	cache, err := os.UserCacheDir()
	if err != nil {
		return "", err
	}
	dir := filepath.Join(cache, "belay", "testbed", name)
	bin, marker := filepath.Join(dir, "bin"), filepath.Join(dir, "complete")
	if err := os.MkdirAll(filepath.Dir(dir), 0o755); err != nil {
		return "", err
	}
	lock, err := os.Create(dir + ".lock")
	if err != nil {
		return "", err
	}
	defer lock.Close()
	if err := syscall.Flock(int(lock.Fd()), syscall.LOCK_EX); err != nil {
		return "", fmt.Errorf("lock %s: %w", lock.Name(), err)
	}
	if _, err := os.Stat(marker); err == nil && checkPrograms(bin) == nil {
		return bin, nil
	}
	if err := os.RemoveAll(dir); err != nil {
		return "", err
	}
	if err := install(dir); err != nil {
		return "", fmt.Errorf("install %s: %w", name, err)
	}
	if err := checkPrograms(bin); err != nil {
		return "", fmt.Errorf("install %s: %w", name, err)
	}
	return bin, os.WriteFile(marker, nil, 0o644)
}

func run(ctx context.Context, env []string, program string, args ...string) error {
	p, err := process.Start(os.Stderr, env, program, args...)
	if err != nil {
		return err
	}
	defer context.AfterFunc(ctx, p.Kill)()
	if err := p.Wait(); err != nil {
		return fmt.Errorf("%s: %w", program, cmp.Or(ctx.Err(), err))
	}
	return nil
}
