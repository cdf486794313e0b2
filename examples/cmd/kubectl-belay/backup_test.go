package main

import (
	"slices"
	"testing"

	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin/backups"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
)

func TestBackupAndRestore(t *testing.T) {
	site := newSite(t)
	ctx := site.Context()
	harvester, err := backups.Start(site.World)
	site.Must(err)
	o := newOperator(t, site.Cell, backupRoles...)
	await := func(what, resource, name, path string) {
		site.Until(what, func() bool {
			out, _ := site.Kubectl("get", "-n", site.Namespace, resource, name, "-o", "jsonpath="+path)
			return out != "" && out != "false"
		})
	}

	finish, release := harvester.Hold(backups.FinishUpload), harvester.Hold(backups.ReleaseUpload)
	_, err = harvester.Backup(ctx, "nightly", "vm1")
	site.Must(err)
	site.Await("an upload", func(e testbed.Entry) bool { return e.Resource == backups.Uploads })
	o.run(exitOK, "explain", "vmbackup/nightly").prints("unfinished, can be aborted")
	o.run(exitNotFound, "explain", "vmbackup/typo")
	o.run(exitOK, "abort", "vmbackup/nightly", "--dry-run").prints("^would delete VirtualMachineBackup ")
	o.wroteNothing()

	abort := o.start("abort", "vmbackup/nightly")
	abort.awaitOutput(site.Cell, "waiting: LonghornBackupRemains")
	o.run(exitBlocked, "explain", "vmbackup/nightly").prints("! LonghornBackupRemains: ", "Cancelled by kubectl-belay")
	release()
	abort.exits(exitOK).prints("^vmbackup/nightly: Aborted")
	site.AwaitGone(backups.Backups, site.Namespace, "nightly")
	finish()

	_, err = harvester.Backup(ctx, "good", "vm1")
	site.Must(err)
	await("the backup to finish", "virtualmachinebackup", "good", "{.status.readyToUse}")
	o.run(exitNotFound, "abort", "vmbackup/good").prints("nothing to abort")
	o.run(exitOK, "explain", "vmbackup/good").prints(`\(finished\)`)

	harvester.Hold(backups.Provision)
	_, err = harvester.Restore(ctx, "copy", "good", "vm2", true)
	site.Must(err)
	site.Await("the new VM", func(e testbed.Entry) bool { return e.Is(kubevirt.VMs, "vm2") })
	restorer := newOperator(t, site.Cell, slices.Concat(backupRoles, []string{"backup-delete-vm"})...)
	restorer.run(exitOK, "explain", "vmrestore/copy").prints("unfinished, can be aborted")
	restorer.run(exitRefused, "abort", "vmrestore/copy").prints("add --delete-vm")
	restorer.wroteNothing()
	restorer.run(exitOK, "abort", "vmrestore/copy", "--delete-vm").prints("^delete VirtualMachine .*/vm2", "^vmrestore/copy: Aborted")
	site.AwaitGone(kubevirt.VMs, site.Namespace, "vm2")

	site.Must(site.VM.SetRunStrategy(ctx, kubevirt.Halted))
	site.AwaitGone(kubevirt.VMIs, site.Namespace, "vm1")
	_, err = harvester.Restore(ctx, "replace", "good", "vm1", false)
	site.Must(err)
	restorer.run(exitOK, "explain", "vmrestore/replace").prints("cannot be aborted: it replaces a VM")
	restorer.run(exitRefused, "abort", "vmrestore/replace", "--delete-vm").prints("^error: .*it replaces a VM")
}
