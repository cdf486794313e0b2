// Package volume is the one join of pod, claim, VolumeAttachment and storage system, and
// the release that rests on it. The public package of the same name shows hosts a part.
package volume
